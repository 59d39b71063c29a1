"""The paper's method, CiSS-Net: a policy chooses which predictions become context."""
