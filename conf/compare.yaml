defaults:
  - compare_schema
  - groups
  - compare: ${device}
