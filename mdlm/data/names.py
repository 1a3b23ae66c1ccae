"""The names of sources that are known without being told."""

VALIDATION = "validation"
IGNORE = "ignore"
SFT = "sft"
GENERAL = "general"
DOMAINS = ("fineweb-edu", "finemath", "python-edu", "cosmopedia", "dclm")

# Recipes give these a weight whether or not the data has them. Any other absent name is taken for a typo.
WELL_KNOWN = (SFT, GENERAL, *DOMAINS)
