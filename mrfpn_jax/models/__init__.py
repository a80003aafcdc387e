"""Pure linen modules. They compute in the dtype of their input and keep float32 weights."""
