"""`flashgpt bench`: the operators, checked and timed beside their peers."""
