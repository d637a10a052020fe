"""Suspends and resumes CUDA processes through NVIDIA's checkpoint API."""
