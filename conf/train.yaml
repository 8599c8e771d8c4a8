defaults:
  - train_schema
  - groups
