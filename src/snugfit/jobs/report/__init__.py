"""What a run says of itself: report.html, and the model card."""
