"""XGBoost: its file formats, and what each of its versions means by them."""
