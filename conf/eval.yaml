defaults:
  - eval_schema
  - attention: auto
