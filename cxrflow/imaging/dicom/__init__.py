"""DICOM: the header, the stored values, and the grey levels that a viewer shows."""
