"""What is known of a node: the notices that apply to it, and whether it is still alive."""
