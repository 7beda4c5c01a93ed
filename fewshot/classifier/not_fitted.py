"""The error of an unfitted classifier. It is imported on demand, since importing scikit-learn takes 0.3 s."""

from sklearn.exceptions import NotFittedError

from fewshot.errors import UserError


class ClassifierNotFittedError(UserError, NotFittedError):
    """Also an AttributeError, so that `hasattr(classifier, "classes_")` is false."""
