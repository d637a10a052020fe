"""The webhook and the controller, which are the only parts that change pods."""
