defaults:
  - export_schema
