name: identity
summary: Returns its input, the baseline of restoration.
task: restoration
builder: torch.nn:Identity
