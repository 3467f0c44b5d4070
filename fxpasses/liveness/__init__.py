"""The one model of the bytes that are alive during a step, and the dry run that checks it."""
