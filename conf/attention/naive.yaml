# The definition: builds the whole queries x keys matrix.
backend: naive
