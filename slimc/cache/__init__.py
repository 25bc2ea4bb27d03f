"""The on-disk cache, the fingerprints that key it, and the journal that resumes an interrupted run."""
