defaults:
  - sample_schema
  - attention: auto
