"""Recording, planning, replaying and checking steps. Knows no model and no device."""
