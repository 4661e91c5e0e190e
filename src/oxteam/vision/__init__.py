"""Classifying photographs: from a folder to a trained model, its report and its predictions."""
