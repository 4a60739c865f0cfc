"""An interpreter for the GE graphs that torchair emits."""
