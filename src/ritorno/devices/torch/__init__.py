"""Any device that torch reaches. It runs each op by its reference."""
