"""The Ray engine: finding or starting a cluster, placing workers and submitting jobs."""
