# Every weight is trained.
_target_: mdlm.models.no_adapter
