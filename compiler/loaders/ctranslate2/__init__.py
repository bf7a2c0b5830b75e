"""CTranslate2's translators."""
