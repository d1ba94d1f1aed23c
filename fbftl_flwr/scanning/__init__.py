"""Looking for a backdoor in a trained model, without knowing the trigger."""
