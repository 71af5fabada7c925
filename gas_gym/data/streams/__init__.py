"""Values that each come at times of their own."""
