"""Operations that span all shards, written once for both backends."""
