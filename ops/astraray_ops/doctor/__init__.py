"""`astraray doctor`: gathers facts about this machine and its fleet, and judges them. It changes nothing."""
