"""Loading a trained model or an export, and scoring or predicting rows with it."""
