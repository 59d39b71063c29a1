"""Label values that are not classes. Classes count from 0."""

IGNORED = -1  # no classification loss and no score, but the policy still acts there
PADDING = -2  # outside the image: no loss of any kind
