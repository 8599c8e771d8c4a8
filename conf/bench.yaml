defaults:
  - bench_schema
  - _self_

device: cpu # the command line picks cuda where there is a GPU
rounds: 4
turn_ms: 6
timeout_seconds: 120
