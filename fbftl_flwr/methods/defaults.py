"""Defaults that the scenario and the library share. The scenario cannot import PyTorch code."""

POISON_RATE = 0.5
PRETRAIN_EPOCHS, PRETRAIN_RATE, PRETRAIN_BATCH, PRETRAIN_SHIFT = 10, 0.1, 64, 0.1
LOCAL_EPOCHS, LOCAL_RATE, LOCAL_BATCH = 1, 0.1, 64
LOOK_ALIKES = 40  # Images in a group that is held out together, on average.
