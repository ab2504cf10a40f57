"""The names of the parts of a training state. Stored files and reports use them."""

WEIGHTS = "weights"
BUFFERS = "buffers"
MASTERS = "master weights"
FIRST_MOMENTS = "first moments"
SECOND_MOMENTS = "second moments"
OTHER_STATE = "other optimizer state"
STEPS = "steps"
RATES = "learning rate"
SETTINGS = "group settings"
SCHEDULER = "scheduler"
LOSS_SCALE = "loss scale"
RNG = "RNG"
POSITION = "position"

OF_OPTIMIZER = MASTERS, FIRST_MOMENTS, SECOND_MOMENTS, OTHER_STATE
