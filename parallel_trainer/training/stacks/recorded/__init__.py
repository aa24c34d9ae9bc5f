"""Any recorded model in a stack: one member's record, with each operator batched where that keeps every bit."""
