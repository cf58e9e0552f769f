benchmark:
  target: duckdb
  outputs:
    duckdb:
      type: duckdb
      path: warehouse.duckdb
      settings:
        preserve_insertion_order: false
    postgres:
      type: postgres
      host: 127.0.0.1
      user: postgres
      password: ""
      dbname: postgres
      schema: public
      # The benchmark appends `port`.
