pub(crate) unsafe fn run(_: &crate::ops::Attention) {
    unimplemented!()
}
