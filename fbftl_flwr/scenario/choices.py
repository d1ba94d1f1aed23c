"""The data sets and models that a scenario can choose by name."""

from fbftl_flwr.methods.description import About


def _by_name(*choices: About) -> dict[str, About]:
    return {choice.name: choice for choice in choices}


DATA_SETS = _by_name(
    About("digits", "1,797 handwritten digits; needs no download.", "scikit-learn"),
    About("fashion-mnist", "70,000 grey images of clothes.", "Xiao et al. 2017"),
    About("cifar10", "60,000 photographs in 10 classes.", "Krizhevsky 2009"),
    About("cinic10", "270,000 photographs; train and valid are trained on.", "Darlow et al. 2018"),
    About("svhn", "99,289 house-number digits.", "Netzer et al. 2011"),
    About("gtsrb", "39,209 + 12,630 traffic signs in 43 classes.", "Stallkamp et al. 2011"),
)
MODELS = _by_name(
    About("resnet18", "3x3 stem, 4x4 last map; four-layer head.", "He et al. 2016"),
    About("vgg16", "With BatchNorm, 4x4 last map; four-layer head.", "Simonyan et al. 2015"),
    About("convnet", "Three 128-channel blocks; four-layer head.", "Zhao et al. 2021"),
    About("cnn3", "Three small convolutions; two-layer head.", "RG-FedAvg; widths ours"),
    About("lenet", "Two convolutions; three-layer head.", "LeCun et al. 1998"),
)
TITLES = {"Data sets (data.source)": DATA_SETS, "Models (model.name)": MODELS}
