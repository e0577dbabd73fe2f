"""Read the FP8 settings in the config files of other trainers."""
