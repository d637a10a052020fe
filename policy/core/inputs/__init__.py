"""Takes in notices, requests, reports and heartbeats."""
