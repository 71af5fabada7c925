"""Objects from pixels."""
