import torch

DEVICE = torch.device("cuda", 0)
DTYPE = torch.bfloat16
FP8 = torch.float8_e4m3fn


def worst_error(got, expected):
    """The largest relative error of any token, so that one wrong one cannot hide among many."""
    difference = (got.cpu().float() - expected).flatten(1)
    return float((difference.norm(dim=1) / expected.flatten(1).norm(dim=1).clamp(min=1e-20)).max())
