import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from tvta.text.visemes import BLANK, CTC_LABELS, count_ctc_steps
from tvta.training.ctc import VisemeLoss

VISEME_SEQUENCES = st.lists(st.lists(st.sampled_from(["OV", "LB", "BV"]), max_size=5), min_size=1, max_size=4)


@given(VISEME_SEQUENCES, st.integers(0, 4), st.integers(0, 99))
def test_loss_and_gradient_match_torch_ctc(sequences, spare_segment_count, seed):
    segment_count = max(1, *map(count_ctc_steps, sequences)) + spare_segment_count
    shape = (len(sequences), segment_count, len(CTC_LABELS))
    logits = (3 * torch.randn(shape, generator=torch.Generator().manual_seed(seed))).double().requires_grad_()
    targets = torch.tensor([CTC_LABELS.index(viseme) for visemes in sequences for viseme in visemes], dtype=torch.long)
    lengths = torch.tensor(list(map(len, sequences)))
    segment_counts = torch.full_like(lengths, segment_count)
    per_clip = F.ctc_loss(logits.log_softmax(-1).transpose(0, 1), targets, segment_counts, lengths, BLANK, "none")
    expected = (per_clip * (lengths > 0) / lengths.clamp(min=1)).mean()
    actual = VisemeLoss(sequences)(logits, torch.arange(len(sequences)))
    tolerances = {"atol": 1e-7, "rtol": 1e-7}  # the weights, 1 / length, are FP32
    torch.testing.assert_close(actual, expected, **tolerances)
    torch.testing.assert_close(*(torch.autograd.grad(loss, logits) for loss in (actual, expected)), **tolerances)
