"""The checks for an offline GPU machine. All but `build` is copied there, so imports are relative.

Outside `steps`, only the standard library may be used: nothing else is there yet.
"""
