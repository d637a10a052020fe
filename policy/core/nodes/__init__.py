"""What a notice, a silence or a lease means for a node."""
