# Labelled greyscale images of any one size: see docs/images.md.
_target_: mdlm.data.Images
path: hf://datasets/ylecun/mnist  # or a file, folder or glob of Parquet or IDX files, gzipped or not
val_path: null  # the same for validation; null: the validation or test files under path, or else a held-out part
val_fraction: 0.1  # the size of that part
bins: 32  # shades of grey, from 2 to 256
classes: null  # null: told from the data
label_dropout: 0.1  # the fraction of training images with the null label, which guidance needs
