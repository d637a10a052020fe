"""What is known of a job's checkpoints: their cost, their method, their drills and their expiry."""
