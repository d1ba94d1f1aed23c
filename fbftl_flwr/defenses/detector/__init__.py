"""The trigger detector, which the eraser and the calibrated filter share."""
