"""Advice that several checks of the links between cards give, in whichever process they run."""

BROKEN_LINK_ADVICE = (
    "`rigserve doctor` shows the IOMMU, ACS and `uvm_disable_hmm` settings that usually cause this. "
    "To do without peer access, set `p2p: false` in the rig file and write the configs again"
)
HUNG_LINK_WARNING = (
    "A collective that was killed can leave its cards at 100% until they are reset, "
    "so look at `nvidia-smi` before you try again"
)
