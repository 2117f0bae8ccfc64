"""Running a network faster than eager torch, and checking that it agrees."""
