"""`dp_reshardable` state on any layout: the map at a save, and the load through it."""
