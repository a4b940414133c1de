import torch

# Without an accelerator, test_fake_device.py runs those tests in a process that has the fake one.
collect_ignore = [] if torch.cuda.is_available() or hasattr(torch, "fake") else ["accelerated"]
