name: benchmark
profile: benchmark
flags:
  send_anonymous_usage_stats: false
# The benchmark appends `vars`, with the column names and the source relation.
