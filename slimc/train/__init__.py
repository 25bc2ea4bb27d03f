"""The training loop, its losses and callbacks, and the teacher."""
