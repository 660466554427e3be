"""The vocabulary of DVS-Lip (Tan et al., CVPR 2022), in the two subsets that papers score separately."""

_CONFUSABLE = """
    action allow allowed america american around being benefit benefits billion called challenge change court
    difference different election evening giving ground happen happened having heavy legal little meeting
    million missing needs number numbers paying press price russia russian spend spent syria syrian taken taking
    terms these thing think times words worst
"""
_COMMON = """
    accused another attacks banks become between capital chief couple death described during economic education
    england everything exactly general germany house hundreds immigration judge labour leaders london majority
    military minutes perhaps point potential question really right saying security several should significant
    started still support tomorrow under warning water welcome years young
"""

# As the TVTA paper names them. The data set's own code swaps the two names.
SUBSETS = {"acc1": frozenset(_CONFUSABLE.split()), "acc2": frozenset(_COMMON.split())}
CLIPS = {"train": 14_896, "test": 4_975}
WORDS = SUBSETS["acc1"] | SUBSETS["acc2"]
